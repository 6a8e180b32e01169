from opprofd.analysis.breakdown import breakdown_of
from opprofd.analysis.window.merge import merge
from opprofd.cli.live.recent_breakdowns import RecentBreakdowns
from tests.support.scripted_loops import healthy, sample


def test_a_live_breakdown_lags_by_a_tenth_at_most_and_is_seldom_made_on_a_long_run():
    windows, recent, made = sample(healthy(100), 200), RecentBreakdowns(), []
    for count in range(1, len(windows) + 1):
        (total,) = merge(windows[:count])
        recent.keep_only([total])
        rows = recent.of(total)
        assert sum(row.wall_ns for row in rows) >= total.duration_ns / 1.1
        if rows == breakdown_of(total):
            made.append(count)
    assert made[:8] == list(range(1, 9)) and sum(count > 50 for count in made) <= 8
