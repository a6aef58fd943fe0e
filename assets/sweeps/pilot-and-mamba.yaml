# The transformer beside Mamba, on the sites that both have.
models: [pilot, pilot-mamba]
data:
  mixed: {n: 500}
  changed: {n: 100, change: operand}
analyses:
  - analysis: evaluate
    data: [mixed]
    settings: {by: depth}
  - analysis: probe
    data: [mixed]
    settings: {label: char_depth}
  - analysis: patch
    data: [changed]
    settings: {site: resid_pre, positions: [changed, equals], per_position: true}
