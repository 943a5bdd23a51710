from secure_fl.api import approve as approve
from secure_fl.api import audit_run as audit_run
from secure_fl.api import check as check
from secure_fl.api import check_join as check_join
from secure_fl.api import compare as compare
from secure_fl.api import coordinate as coordinate
from secure_fl.api import deploy_local as deploy_local
from secure_fl.api import evaluate as evaluate
from secure_fl.api import init as init
from secure_fl.api import join as join
from secure_fl.api import keygen as keygen
from secure_fl.api import make_extract as make_extract
from secure_fl.api import plan as plan
from secure_fl.api import predict as predict
from secure_fl.api import run as run
from secure_fl.api import simulate as simulate
from secure_fl.api import status as status
from secure_fl.errors import ConfigError as ConfigError
from secure_fl.errors import DataError as DataError
from secure_fl.errors import InputError as InputError
from secure_fl.errors import RunError as RunError
from secure_fl.errors import SecureFLError as SecureFLError
from secure_fl.export.predict import Model as Model
from secure_fl.export.predict import load_model as load_model
from secure_fl.storage.summary import SiteSummary as SiteSummary
from secure_fl.storage.summary import Summary as Summary

__version__: str
