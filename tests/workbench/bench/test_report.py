from anyattn._problem.cases import Case
from anyattn.workbench._bench.race import Measurement, Outcome
from anyattn.workbench._bench.report import distribution_text, group_tables, summary_text


def result(name, *outcomes, group="prefill"):
    case = Case(group, name, 1, 2, 2, 3, 4, 5, 5, rivals=tuple("ABCD"))
    return Measurement(case, outcomes, 10**9, 10**8, 2e11, 4e10)


def timed(library, seconds, form="plain"):
    return Outcome(library, form, [0.95 * seconds, seconds, 1.05 * seconds])


def test_a_row_shows_each_librarys_best_form_and_every_fault():
    case = result(
        "bert",
        timed("anyattn", 0.01),
        timed("A", 0.09),
        timed("A", 0.02, "folded"),
        timed("B", 0.03),
        Outcome("C", "plain", [], "wrong: error 1"),
    )
    (table,) = group_tables([case], "ABCD", rounds=3)
    _, row, fault = table.splitlines()
    assert " ".join(row.split()) == (
        "bert 1,2,2,3,4,5 10.0 ms ~5% 100.0 50% 25% 20.0 ms ~5% 30.0 ms ~5% wrong - 2.00x A folded"
    )
    assert fault == "  ! bert: C plain: wrong: error 1"


def test_a_group_gives_its_geometric_mean_and_worst_case_and_admits_gaps():
    text = summary_text(
        [
            result("fast", timed("anyattn", 1), timed("A", 8)),
            result("slow", timed("anyattn", 2), timed("A", 1)),
            result("alone", timed("anyattn", 1)),
            result("other", timed("anyattn", 1), group="decode"),
        ]
    )
    _, line = text.splitlines()
    assert " ".join(line.split()) == "prefill 2.00x 0.50x slow (only 2 of 3 cases)"


def test_the_distribution_counts_every_ratio_and_names_only_losses_above_100_us():
    wins = [result("win", timed("anyattn", 1), timed("A", 2))] * 18
    slow = result("slow", timed("anyattn", 1e-3), timed("A", 0.9e-3))
    short = result("short", timed("anyattn", 9e-5), timed("A", 4.5e-5))
    lines = [" ".join(it.split()) for it in distribution_text([*wins, slow, short]).splitlines()]
    assert lines[0].startswith("20 ratios: geometric mean 1.79x, worst 0.50x")
    assert {"under 0.80x 1 #", "from 0.80x 1 #", "from 2.00x 18 " + "#" * 18} <= set(lines)
    assert lines[-2:] == [
        "Cases above 100 us that a peer wins: 1",
        "0.90x slow (1,2,2,3,4,5): 1.00 ms, against A plain",
    ]
    assert distribution_text(wins) == ""


def test_a_loss_is_judged_by_the_ratio_that_the_report_shows():
    ours, peer = Outcome("anyattn", "plain", [1, 3, 4]), Outcome("A", "plain", [2, 2, 5])
    case = result("drifting", ours, peer)
    assert case.ratio == 1.25 and ours.seconds > peer.seconds
    assert distribution_text([case]) == ""
