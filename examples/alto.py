"""Recover a coefficient tensor of low rank from a stream, beside the same regression with no rank limit.

    python examples/alto.py

Both models see the same batches, and keep none of them.
"""

import numpy as np

import dmast

RESPONSES, PREDICTORS, VARIABLES, RANK, BATCH = 20, 30, 8, 2, 50


def main() -> None:
    rng = np.random.default_rng(0)
    bases = [rng.normal(size=(size, RANK)) / np.sqrt(size) for size in (RESPONSES, PREDICTORS, VARIABLES)]
    truth = np.einsum("abc,pa,qb,mc->pqm", 3 * rng.normal(size=(RANK,) * 3), *bases)
    # W is known to be of low rank, so the limit does most of the work and a weak ridge is enough.
    models = {"rank 2": dmast.ALTO(RANK, ridge=10), "no limit": dmast.ALTO(PREDICTORS)}

    print("relative error of W")
    for batch in range(1, 9):
        predictors = rng.normal(size=(BATCH, PREDICTORS, VARIABLES))
        noise = rng.normal(size=(BATCH, RESPONSES, VARIABLES))
        responses = np.einsum("pqm,tqm->tpm", truth, predictors) + noise
        print(f"{batch * BATCH:4} steps", end="")
        for name, model in models.items():
            model.partial_fit(predictors, responses)
            print(f"   {name}: {np.linalg.norm(model.coef_ - truth) / np.linalg.norm(truth):.2f}", end="")
        print()


if __name__ == "__main__":
    main()
