"""Other libraries' optimizers that the registry offers. Where names clash, ours win, then torch's."""

TORCH = ("Adadelta", "Adagrad", "Adamax", "ASGD", "LBFGS", "NAdam", "Rprop", "SparseAdam")

TORCH_OPTIMIZER = (
    "A2GradExp", "A2GradInc", "A2GradUni", "AccSGD", "AdaBelief", "AdaBound", "AdaMod", "AdamP", "AggMo", "Apollo",
    "DiffGrad", "MADGRAD", "NovoGrad", "PID", "QHAdam", "QHM", "Ranger", "RangerQH", "RangerVA",
    "SGDP", "SGDW", "Shampoo", "SWATS", "Yogi",
)  # fmt: skip

LEFT_OUT = {
    "adahessian": "it needs backward(create_graph=True), which an ordinary training loop does not do",
    "lookahead": "it wraps another optimizer instead of taking parameters",
}
