# The arithmetic findings, on the shipped models. `make findings` runs this and draws it.
models: [pilot, pilot-v2, step-free]
data:
  # Four operands throughout, so that no difference is just length. Heads are picked on the
  # validation split, and tested on the test split.
  flat-pick: {n: 500, split: val, task: {depth: 0, n_operands: 4}}
  nested-pick: {n: 500, split: val, task: {depth: [1, 2], n_operands: 4}}
  flat: {n: 500, task: {depth: 0, n_operands: 4}}
  nested: {n: 500, task: {depth: [1, 2], n_operands: 4}}
  deep: {n: 500, task: {depth: 3, n_operands: 4}}
  few: {n: 300, task: {depth: [1, 2], n_operands: 4}}
  # The same for step-free. They have no product, so that it has right answers to lose.
  flat-pick/two-digit:
    {preset: step-free, n: 500, split: val, task: {depth: 0, n_operands: 4, operators: "+-"}}
  nested-pick/two-digit:
    {preset: step-free, n: 500, split: val, task: {depth: [1, 2], n_operands: 4, operators: "+-"}}
  flat/two-digit:
    {preset: step-free, n: 500, task: {depth: 0, n_operands: 4, operators: "+-"}}
  nested/two-digit:
    {preset: step-free, n: 500, task: {depth: [1, 2], n_operands: 4, operators: "+-"}}
  deep/two-digit:
    {preset: step-free, n: 500, task: {depth: 3, n_operands: 4, operators: "+-"}}
  few/two-digit:
    {preset: step-free, n: 300, task: {depth: [1, 2], n_operands: 4, operators: "+-"}}
analyses:
  - {analysis: evaluate, models: [pilot, pilot-v2], data: [flat, nested, deep]}
  - analysis: ablate
    models: [pilot, pilot-v2]
    data: [flat-pick, nested-pick, flat, nested, deep]
    settings: {site: head, reference: few}
  - {analysis: head_scores, models: [pilot, pilot-v2], data: few}
  - {analysis: probe, name: depth, models: [pilot, pilot-v2], data: few, settings: {label: char_depth}}
  - {analysis: erase, models: [pilot, pilot-v2], data: nested, settings: {label: char_depth}}

  - analysis: evaluate
    name: evaluate/two-digit
    models: step-free
    data: [flat/two-digit, nested/two-digit, deep/two-digit]
  - analysis: ablate
    name: ablate/two-digit
    models: step-free
    data: [flat-pick/two-digit, nested-pick/two-digit, flat/two-digit, nested/two-digit, deep/two-digit]
    settings: {site: head, reference: few/two-digit}
  - {analysis: head_scores, name: head_scores/two-digit, models: step-free, data: few/two-digit}
  - analysis: probe
    name: depth/two-digit
    models: step-free
    data: few/two-digit
    settings: {label: char_depth}
  - analysis: erase
    name: erase/two-digit
    models: step-free
    data: nested/two-digit
    settings: {label: char_depth}
