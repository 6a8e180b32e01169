from opprofd.daemon.access.audit import Audit


def test_refusals_push_no_action_out_of_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr("opprofd.daemon.access.audit._FILE_BYTES", 1000)
    audit = Audit(tmp_path)
    audit.record("attach", "ada")
    for _ in range(200):
        audit.refused("a stranger", "Attach", "no token was given")
    assert '"who": "ada"' in (tmp_path / "audit.log").read_text()
    refusals = list(tmp_path.glob("refusals.log*"))
    assert len(refusals) == 4 and all(0 < path.stat().st_size <= 1000 for path in refusals)
