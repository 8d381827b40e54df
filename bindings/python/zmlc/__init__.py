"""zmlc compiles a model into one file, and runs it. Start at `compile`, `load` and `Generator`."""

from ._compile import compile
from ._errors import (
    ArgumentError,
    CompileError,
    Error,
    FileError,
    MissingFileError,
    PlatformError,
    RunError,
)
from ._media import (
    Detection,
    Detector,
    ImageClassifier,
    ImageEmbedder,
    Segment,
    Transcriber,
    Transcript,
)
from ._model import Entry, LoadOptions, Model, Parameter, Signature, load
from ._native import VERSION as _VERSION
from ._native import Buffer, Donation
from ._ops import CustomOp
from ._text import (
    Classifier,
    Embedder,
    GenerateOptions,
    Generation,
    Generator,
    Label,
    LogProbs,
    Span,
)

__version__: str = _VERSION

__all__ = [
    "ArgumentError",
    "Buffer",
    "Classifier",
    "CompileError",
    "CustomOp",
    "Detection",
    "Detector",
    "Donation",
    "Embedder",
    "Entry",
    "Error",
    "FileError",
    "GenerateOptions",
    "Generation",
    "Generator",
    "ImageClassifier",
    "ImageEmbedder",
    "Label",
    "LoadOptions",
    "LogProbs",
    "MissingFileError",
    "Model",
    "Parameter",
    "PlatformError",
    "RunError",
    "Segment",
    "Signature",
    "Span",
    "Transcriber",
    "Transcript",
    "compile",
    "load",
]
