"""The optimizers' own packages, behind the arguments that torch.optim takes. A group has `params` and their `names`."""

from unittest import mock

import muon
import torch
from came_pytorch.CAME import CAME
from prodigyplus import ProdigyPlusScheduleFree


def came(groups, **options):
    return CAME(groups, lr=1, **options)


class ProdigyInFp32(ProdigyPlusScheduleFree):
    """The package keeps its samples of the first weights, and of the gradients' sum, in bf16."""

    def __init__(self, groups, eps=1e-8, **options):
        super().__init__(groups, eps=None if eps == "atan2" else eps, **options)

    def initialise_state_internal(self, p, group):
        state, is_new = super().initialise_state_internal(p, group)
        if is_new:
            state["p0"] = self.get_sliced_tensor(p).clone()
            if "s" in state:
                state["s"] = state["s"].float()
        return state, is_new


class Muon:
    """The author's package, or torch.optim.Muon for the options that it lacks. Both are given filters as matrices."""

    def __init__(self, groups, ns_precision="fp32", adam_lr_ratio=1, **options):
        adam = {key.removeprefix("adam_"): options.pop(key) for key in list(options) if key.startswith("adam_")}
        self.param_groups, self.widens, self.parts, self.views = groups, ns_precision == "fp32", [], []
        for group in groups:
            matrices, others = [], []
            for name, value in zip(group["names"], group["params"], strict=True):
                is_hidden = value.ndim > 1 and not name.endswith("outer")
                view = torch.nn.Parameter(value.data.flatten(1) if is_hidden else value.data)
                (matrices if is_hidden else others).append(view)
                self.views.append((view, value))
            self.parts.append((group, 1, self.for_matrices(matrices, options)))
            auxiliary = muon.SingleDeviceMuonWithAuxAdam([{"params": others, "use_muon": False} | adam])
            self.parts.append((group, adam_lr_ratio, auxiliary))

    @staticmethod
    def for_matrices(matrices, options):
        if options.get("adjust_lr_fn") == "original":
            return muon.SingleDeviceMuon(matrices, **{key: options[key] for key in options.keys() - {"adjust_lr_fn"}})
        return torch.optim.Muon(matrices, **{"weight_decay": 0, "adjust_lr_fn": "match_rms_adamw"} | options)

    def step(self):
        for view, value in self.views:
            view.grad = value.grad.view_as(view)
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone if self.widens else torch.Tensor.bfloat16):
            for group, ratio, optimizer in self.parts:
                optimizer.param_groups[0]["lr"] = ratio * group["lr"]
                optimizer.step()
