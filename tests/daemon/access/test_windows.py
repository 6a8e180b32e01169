from opprofd.analysis.window.jobs import NO_OWNER
from opprofd.daemon.access.caller import AccessRole, Caller, operator
from opprofd.daemon.access.windows import visible_windows
from opprofd.protos.v1.common_pb2 import Process
from opprofd.protos.v1.window_pb2 import Window

ADA = Caller(AccessRole.READ, "", 41001)
HERS, HIS = ({"user": user} for user in ("41001", "41002"))


def test_the_noted_owner_decides_and_the_users_name_only_where_there_is_none():
    shown = [Process(owner_uid=41001, labels=HIS), Process(labels=HERS)]
    hidden = [Process(owner_uid=uid, labels=HERS) for uid in (0, NO_OWNER)] + [Process(labels=HIS), Process()]
    windows = [Window(process=process) for process in shown + hidden]
    assert [window.process for window in visible_windows(windows, ADA)] == shown
    assert list(visible_windows(windows, operator(""))) == windows


def test_dumps_and_gpus_of_others_are_taken_out_of_a_copy():
    window = Window(process=Process(labels=HERS))
    for labels, used in ((HERS, True), (HIS, False)):
        window.gpus.add(used_by_process=used)
        window.dump_series.add(processes=[{"process": {"labels": one}} for one in (HERS, labels)])
    (own,) = visible_windows([window], ADA)
    assert (list(own.gpus), list(own.dump_series)) == (window.gpus[:1], window.dump_series[:1])
    assert len(window.gpus) == len(window.dump_series) == 2
