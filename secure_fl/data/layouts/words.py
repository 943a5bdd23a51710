"""What the words in the names of files, folders and columns suggest."""

import re
from collections.abc import Collection

from secure_fl.config.text import fold
from secure_fl.data.cases import SIDE_NAMES, Side


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile("|".join(words.split()))


MASK = _any_of(
    r"\w*masks? masken? msks? \w*labels? labelmaps? labelst[rs] lbls? \w*segs? segm\w* gts? "
    r"ground truths? groundtruths? ann annos? annots? annotations? contours? outlines? rois? "
    r"manual rtstruct"
)
IMAGE = _any_of(r"images? imagest[rs] imgs? imaging volumes? scans? data raw files? paths? dir")
DERIVED = _any_of(r"overlays? visuali[sz]ations? viz vis previews? thumbs? thumbnails? superpixels")
INSTANCES = _any_of(r"objects? instances?")
RATER = _any_of(r"(rater|reader|expert|annotator|observer|radiologist|doctor)s?[0-9]* 1st 2nd 3rd")
GROUP = _any_of(r"cent(er|re) site hospital batch fold part vendor scanner cohort group set")
_PATIENT = re.compile(r"(patient|participant|subject|subj|sub|case|pat|pt|id|p|s)[-_ ]?[0-9]+")
_CLASS = _any_of(
    r"\w*normal \w*healthy benign malignant positive negative pos neg yes no non not with without "
    r"true false controls? sick diseased? \w*infected mild moderate severe low high other class "
    r"grade stage type level label category score birads pirads gleason isup "
    r"good bad gesund krank \w*cancer\w* \w*tumou?rs? \w{3,}omas? "
    r"\w{3,}itis \w{3,}osis \w{3,}pathy \w+cytes? \w+phils? \w+blasts? \w*dement\w* pneumo\w+ "
    r"covid viral bacterial tb effusion opacity nodules? mass lesions? cysts? stones? polyps? "
    r"ulcer\w* fractured? bleed(ing)? ha?emorrhage stroke infarct\w* o?edema cataract drusen "
    r"nevus naevus nevi stroma mucosa adipose debris parasitized hgg lgg ad mci cn cnv dme bcc "
    r"scc mel nv axial coronal sagittal frontal lateral left right male female ct mri? cxr xray "
    r"head brain chest lungs? breast abdomen liver kidney colon hand knee"
)


def tokens(text: str) -> list[str]:
    """Split a name at punctuation, and where a capital follows a small letter."""
    return re.findall(r"[^\W_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)))


def words(text: str) -> list[str]:
    """Like `tokens`, but also part letters from digits, and drop a number's leading zeros."""
    parts = (part for token in tokens(text) for part in re.findall(r"[0-9]+|[^0-9]+", token))
    return [part.lstrip("0") or "0" for part in parts]


def mentions(text: str, kind: re.Pattern[str]) -> bool:
    return any(map(kind.fullmatch, (*tokens(text), *words(text))))


def side_in(folder: str) -> Side | None:
    """Return the split that a folder such as `train_images` or `imagesTs` is named for."""
    names = {**SIDE_NAMES, "tr": SIDE_NAMES["train"], "ts": SIDE_NAMES["test"]}
    own = words(folder)
    sides = {names[word] for word in own if word in names}
    is_role = any(MASK.fullmatch(word) or IMAGE.fullmatch(word) for word in own)
    plain = not re.search("[0-9]{3}", folder) and (is_role or not {"tr", "ts"} & set(own))
    return sides.pop() if len(sides) == 1 and plain else None


def is_class_name(name: str) -> bool:
    return mentions(name, _CLASS) and not re.search("[0-9]{3}", name)


def are_class_names(names: Collection[str]) -> bool:
    """Whether enough of some names are words for findings. One could be a surname by chance."""
    return bool(names) and 4 * sum(map(is_class_name, names)) >= len(names)


def are_ids(names: Collection[str]) -> bool:
    """Whether names are numbered as patients are: `P07`, `case 3`, `TCGA_CS_4941`."""
    numbered = [n for n in names if _PATIENT.fullmatch(fold(n)) or re.search("[0-9]{3}", n)]
    return len(numbered) >= 3 and 2 * len(numbered) > len(names)


def is_person(name: str) -> bool:
    """Whether a name is written as a person's is: `Doe^Jane`, `Doe, Jane`, `Jane_Doe`."""
    parts = re.split(r"[\s_,]+", name)
    return "^" in name or (len(parts) > 1 and all(p.isalpha() and p.istitle() for p in parts))
