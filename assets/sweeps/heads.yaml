# Which heads do flat and nested expressions need, and does the kind of ablation matter?
models: [pilot]
seeds: [0, 1]
data:
  flat: {n: 250, task: {depth: 0, n_operands: [4, 5]}}
  nested: {n: 250, task: {depth: 2, n_operands: [4, 5]}}
  moved: {n: 50, change: parentheses}
analyses:
  - analysis: evaluate
    data: [flat, nested]
  - analysis: ablate
    data: [flat, nested]
    settings: {site: head}
    grid: {method: [mean, zero]}
  - analysis: patch
    data: [moved]
    settings: {site: head}
