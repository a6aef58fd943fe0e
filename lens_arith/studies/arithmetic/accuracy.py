"""Can the model do the task at all?"""

import warnings

from lens_arith.analysis.behaviour.evaluation import evaluate
from lens_arith.core import intervals
from lens_arith.core.errors import InputWarning
from lens_arith.studies.arithmetic.study import Study
from lens_arith.studies.report import listed, quote
from lens_arith.viz.charts import lines
from lens_arith.viz.page import Section, Table, about

_ABLE = 0.5


def measure(study: Study) -> None:
    report, deep = study.report, {example.prompt for example in study.sets.deep}
    study.runner.check_prompts([e.prompt for e in study.sets.everything if e.prompt not in deep])
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # Depth 3 is meant.
        result = evaluate(study.model, study.sets.everything, by="depth")
    each = result.per_example
    commonest = each.groupby("depth")["answer"].agg(
        lambda a: a.astype(str).value_counts(normalize=True).max()
    )
    table = result.table.assign(commonest_answer=commonest.to_numpy())
    trained = each[~each["prompt"].isin(deep)]
    overall = intervals.mean(
        trained["value"].to_numpy(),
        scale=intervals.RIGHT_OR_WRONG,
        n=intervals.effective_size(trained["prompt"]),
    )
    figures = listed([f"{quote(row)} at depth {row['depth']}" for row in table.to_dict("records")])
    if overall.value < _ABLE:
        study.metric = "log_prob"
        report.opening.append(
            f"This model cannot do the task: it gets {quote(overall.columns())} of whole answers "
            "right. What follows describes its guesses, not arithmetic, and ablations are scored "
            "by the log probability of the right answer, since there is little accuracy to lose."
        )
    report.opening.append(f"Whole answers are right {figures}. Brackets hold 95% intervals.")
    figure = lines(
        table,
        x=["depth"],
        references={"commonest_answer": "always the commonest answer"},
        title="Whole answers right, by depth of parentheses",
        unit="accuracy",
        joined=False,
    ).update_yaxes(range=[-0.03, 1.03])
    how = (
        "An answer counts only if every token of it is right, the end token too. "
        f"{study.sets.origin}"
    )
    report.sections.append(Section("Can it do the task?", [how, figure, Table("Accuracy", table)]))
    report.results["accuracy"], report.about = result, about(result.provenance)
