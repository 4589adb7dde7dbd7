"""Find the hubs in an embedding space, see what they do to nearest-neighbour explanations, and remove them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.6.1"

# Each name is imported on first use, so that `import hubnotes` loads neither torch nor numba.
_NAMES_BY_MODULE = {
    "data.dataset": ["make_dataset"],
    "data.own": ["load_dataset"],
    "encoders.base": ["Encoder"],
    "encoders.pretrained": ["PretrainedEncoder"],
    "encoders.resnet": ["ResNet18"],
    "encoders.text_cnn": ["TextCNN"],
    "encoders.training": ["CollapseWarning", "DivergenceError", "train"],
    "encoders.embedding": ["embed"],
    "encoders.losses": ["CrossEntropyLoss", "SupervisedContrastiveLoss", "TripletLoss"],
    "explain.classifier": ["ExampleClassifier"],
    "explain.plausibility": [
        "identical_class_test",
        "identical_subclass_test",
        "merge_classes",
        "subclass_matches",
    ],
    "hubs.balancing": ["InvertedSoftmax", "Sinkhorn"],
    "hubs.measures": ["Hubness", "hubness"],
    "hubs.mutual_proximity": ["MutualProximity"],
    "hubs.neighborhoods": ["CSLS", "DisSimLocal", "LocalScaling", "LocalizedCentering", "NICDM", "NNN"],
    "hubs.reduction": ["Reduction"],
    "hubs.sampling": ["estimate_hubness"],
    "hubs.transforms": ["Centering", "FNorm", "Whitening"],
    "index.core": ["Index", "knn"],
    "index.graph": ["NeighborsTransformer"],
    "report.audit": ["audit"],
    "data.trec": ["read_qrels"],
    "hubs.alignment": ["Alignment"],
    "index.fix": ["Fix"],
    "index.freezing": ["fit_fix"],
    "report.comparison": ["compare"],
    "report.logs": ["audit_log"],
    "retrieval.classifier": ["RetrievalClassifier"],
    "search.neighbors": ["Neighbors"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if TYPE_CHECKING:
    from hubnotes.data.dataset import make_dataset as make_dataset
    from hubnotes.data.own import load_dataset as load_dataset
    from hubnotes.data.trec import read_qrels as read_qrels
    from hubnotes.encoders.base import Encoder as Encoder
    from hubnotes.encoders.embedding import embed as embed
    from hubnotes.encoders.losses import CrossEntropyLoss as CrossEntropyLoss
    from hubnotes.encoders.losses import SupervisedContrastiveLoss as SupervisedContrastiveLoss
    from hubnotes.encoders.losses import TripletLoss as TripletLoss
    from hubnotes.encoders.pretrained import PretrainedEncoder as PretrainedEncoder
    from hubnotes.encoders.resnet import ResNet18 as ResNet18
    from hubnotes.encoders.text_cnn import TextCNN as TextCNN
    from hubnotes.encoders.training import CollapseWarning as CollapseWarning
    from hubnotes.encoders.training import DivergenceError as DivergenceError
    from hubnotes.encoders.training import train as train
    from hubnotes.explain.classifier import ExampleClassifier as ExampleClassifier
    from hubnotes.explain.plausibility import identical_class_test as identical_class_test
    from hubnotes.explain.plausibility import identical_subclass_test as identical_subclass_test
    from hubnotes.explain.plausibility import merge_classes as merge_classes
    from hubnotes.explain.plausibility import subclass_matches as subclass_matches
    from hubnotes.hubs.alignment import Alignment as Alignment
    from hubnotes.hubs.balancing import InvertedSoftmax as InvertedSoftmax
    from hubnotes.hubs.balancing import Sinkhorn as Sinkhorn
    from hubnotes.hubs.measures import Hubness as Hubness
    from hubnotes.hubs.measures import hubness as hubness
    from hubnotes.hubs.mutual_proximity import MutualProximity as MutualProximity
    from hubnotes.hubs.neighborhoods import CSLS as CSLS
    from hubnotes.hubs.neighborhoods import NICDM as NICDM
    from hubnotes.hubs.neighborhoods import NNN as NNN
    from hubnotes.hubs.neighborhoods import DisSimLocal as DisSimLocal
    from hubnotes.hubs.neighborhoods import LocalizedCentering as LocalizedCentering
    from hubnotes.hubs.neighborhoods import LocalScaling as LocalScaling
    from hubnotes.hubs.reduction import Reduction as Reduction
    from hubnotes.hubs.sampling import estimate_hubness as estimate_hubness
    from hubnotes.hubs.transforms import Centering as Centering
    from hubnotes.hubs.transforms import FNorm as FNorm
    from hubnotes.hubs.transforms import Whitening as Whitening
    from hubnotes.index.core import Index as Index
    from hubnotes.index.core import knn as knn
    from hubnotes.index.fix import Fix as Fix
    from hubnotes.index.freezing import fit_fix as fit_fix
    from hubnotes.index.graph import NeighborsTransformer as NeighborsTransformer
    from hubnotes.report.audit import audit as audit
    from hubnotes.report.comparison import compare as compare
    from hubnotes.report.logs import audit_log as audit_log
    from hubnotes.retrieval.classifier import RetrievalClassifier as RetrievalClassifier
    from hubnotes.search.neighbors import Neighbors as Neighbors
else:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'hubnotes' has no attribute {name!r}")
        return getattr(import_module(f"hubnotes.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
