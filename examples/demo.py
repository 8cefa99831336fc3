"""A short tour of oprt, on the GPU if there is one. Each result is checked against plain NumPy."""

import sys

import numpy as np

import oprt
from oprt import ops

TOLERANCE = 1e-4  # Relative to the largest result: room for float32 sums and cuBLASLt's GELU.


@oprt.define_op("TanhExp")
def tanh_exp(x, *, beta: float = 1.0):
    return x * ops.tanh(ops.exp(beta * x))


def check(label, result, expected):
    error = np.abs(result - expected).max() / np.abs(expected).max()
    agrees = result.shape == expected.shape and error <= TOLERANCE
    print(f"  {label:<34} error {error:.1e}  {'ok' if agrees else 'MISMATCH'}")
    if not agrees:
        sys.exit(f"{label} does not agree with NumPy.")


def main():
    random = np.random.default_rng(0)
    x = random.standard_normal((256, 512), np.float32)
    weight = random.standard_normal((512, 128), np.float32) / 16
    bias = random.standard_normal(128, np.float32)
    x64 = x.astype(np.float64)
    print(f"oprt {oprt.__version__}, running on {oprt.explain('Elu', x).device}")

    print("\nBuilt-in ops, by name or as functions")
    y = oprt.run_op("Elu", x, alpha=1.0)
    check("Elu", y, np.where(x64 >= 0, x64, np.expm1(x64)))
    y = ops.psmish(x, alpha=1.5, beta=0.7)
    check("PSmish", y, 1.5 * x64 * np.tanh(np.log1p(np.exp(0.7 * x64))))

    print("\nAn op of your own, and the gradient derived from its formula")
    grown = np.exp(0.5 * x64)
    check("TanhExp", tanh_exp(x, beta=0.5), x64 * np.tanh(grown))
    dx = oprt.run_op("TanhExpGradient", x, np.ones_like(x), beta=0.5)
    check("TanhExpGradient", dx, np.tanh(grown) + 0.5 * x64 * grown / np.cosh(grown) ** 2)

    print("\nA linear layer with an activation as its epilogue")
    z = x64 @ weight + bias
    y = ops.fused_linear_activation(x, weight, bias, activation="gelu")
    gelu = z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))
    check("gelu(x @ weight + bias)", y, gelu)
    y = ops.fused_linear_activation(x, weight, bias, activation="TanhExp")
    check("TanhExp(x @ weight + bias)", y, z * np.tanh(np.exp(z)))

    for activation in ("gelu", "TanhExp"):
        print(f"\nThe plan for the layer with {activation}")
        print(oprt.explain("FusedGemmEpilogue", x, weight, bias, activation=activation))


if __name__ == "__main__":
    main()
