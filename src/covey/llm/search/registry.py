"""Maps each language method to the space that it searches."""

from covey.llm.search.quantized import CodeSpace
from covey.llm.search.spaces import FullSpace, LoraSpace, LowRankSpace, SearchSpace
from covey.llm.settings.dapo import Joint
from covey.llm.settings.es import FullEs, LanguageMethod, LoraEs, LowRankEs, QuantizedEs
from covey.llm.settings.gradient import GradientMethod

_SPACES: dict[type[LanguageMethod], type[SearchSpace]] = {
    LoraEs: LoraSpace,
    LowRankEs: LowRankSpace,
    FullEs: FullSpace,
    QuantizedEs: CodeSpace,
    Joint: LoraSpace,
}


def space_class(method: LanguageMethod) -> type[SearchSpace]:
    if isinstance(method, GradientMethod):
        return gradient_space_class(method)
    return next(space for kind, space in _SPACES.items() if isinstance(method, kind))


def gradient_space_class(method: GradientMethod) -> type[LoraSpace | FullSpace]:
    return LoraSpace if method.lora else FullSpace
