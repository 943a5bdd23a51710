"""What a study releases, in the sentences that `approve`, `plan` and the audit all use."""

from secure_fl.config.results import scope_of
from secure_fl.config.study import StudyConfig
from secure_fl.results.withholding import FEWEST_PATIENTS, FEWEST_SITES

THRESHOLD = f"at least {FEWEST_PATIENTS} patients from {FEWEST_SITES} sites"


def released(config: StudyConfig) -> list[str]:
    """Empty for a study without `results`."""
    if not (wanted := config.results):
        return []
    private, masks = scope_of(config).private, config.outputs.per_pixel
    scores = "accuracy, sensitivity, specificity, AUC and calibration"
    scores = ("Dice" if private else "Dice and HD95") if masks else scores
    who = "test patients" if private else "patients"
    columns = ", ".join(f"`{column}`" for column in wanted.subgroups)
    texts = [
        f"The coordinator gets results that are pooled over all sites: the test patients' {scores}"
        f", overall and by class, and the number of {who}.",
    ]
    if not config.rounds:
        models = f"the models of run {wanted.of_run}" if wanted.of_run else "`model.weights`"
        texts.insert(0, f"This study trains nothing. It only reports on {models}.")
    elif not private:
        texts.append("It gets the pooled validation score and loss of each round.")
    if columns:
        texts.append(
            f"It gets scores and numbers of {who} by {columns}, with the names of the common "
            "values in those columns."
        )
    if wanted.against_alone:
        texts.append(
            "Each site also trains a model alone, which doubles its training time. "
            + (
                "That comparison has no noise, so it stays at the site."
                if private
                else "The coordinator gets the pooled gain over those models."
            )
        )
    if wanted.release_model:
        texts.append(
            "It gets the global model, and whatever that reveals of the training patients."
        )
    return [*texts, *(_noised(config) if private else _exact(config))]


def _noised(config: StudyConfig) -> list[str]:
    texts = [
        "Every figure is noised, and charged to the test patients' budget. There are no learning "
        "curves, and no numbers of training patients."
    ]
    if not config.rounds:
        texts.append("This study's epsilon does not cover the patients who trained the model.")
    return texts


def _exact(config: StudyConfig) -> list[str]:
    seen = "the pooled counts of all cells and of each two, also the small ones"
    if not config.outputs.per_pixel:
        seen += ", and histograms of the predicted probabilities"
    texts = [
        f"A cell is withheld unless it has {THRESHOLD}, and gives away no withheld "
        "cell of this study. There is no noise, so comparing them with another study's, or with "
        f"metrics that sites share, can reveal more. The other sites also see {seen}. "
        "Each can subtract its own share of a figure, and one that overstates its counts can have "
        "a small cell opened."
    ]
    if sum(site.tests for site in config.sites) < FEWEST_SITES:
        texts.append(f"Fewer than {FEWEST_SITES} sites test, so every score will be withheld.")
    return texts
