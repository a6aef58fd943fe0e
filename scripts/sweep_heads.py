"""A sweep from Python: the keys are those of a sweep file."""

import lens_arith as la

SWEEP = {
    "models": ["pilot"],
    "seeds": [0, 1],
    "data": {
        "flat": {"n": 250, "task": {"depth": 0, "n_operands": [4, 5]}},
        "nested": {"n": 250, "task": {"depth": 2, "n_operands": [4, 5]}},
    },
    "analyses": [
        {"analysis": "ablate", "settings": {"site": "head"}, "grid": {"method": ["mean", "zero"]}}
    ],
}

if __name__ == "__main__":
    table = la.run_sweep(SWEEP, "runs/heads-from-python")
    print(table.pivot_table("effect", ["layer", "head"], ["data", "method"]).round(2))
