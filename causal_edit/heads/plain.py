"""Any other module. It can be searched and patched, but what its output means is unknown."""

from torch import nn

from causal_edit.heads.head import Head


class Plain(Head):
    can_debias = False

    @classmethod
    def matches(cls, model: nn.Module) -> bool:
        return True
