import pytest
from hypothesis import given
from hypothesis import strategies as st

from opprofd.client.addresses import expand_addresses
from opprofd.common.errors import UsageError


@pytest.mark.parametrize(
    ("spec", "addresses"),
    [
        ("n[08-10]:1", "n08:1 n09:1 n10:1"),
        ("n[1,3-4],gpu7:9", "n1:9 n3:9 n4:9 gpu7:9"),
        ("r[1-2]n[1-2]", "r1n1:7878 r1n2:7878 r2n1:7878 r2n2:7878"),
        ("[::1]:5", "[::1]:5"),
        ("a:1,a:1", "a:1"),
        ("unix:///run/a[1-2]", "unix:/run/a[1-2]"),
    ],
)
def test_node_lists_expand_as_slurm_writes_them(spec, addresses):
    assert expand_addresses([spec]) == addresses.split()


def test_a_hosts_file_may_have_comments_a_bom_and_crlf(tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbfn1 slots=8\r\n# spare\r\n\r\nn[2-3]:9 # new\r\n")
    assert expand_addresses([], tmp_path / "hosts") == ["n1:7878", "n2:9", "n3:9"]


@pytest.mark.parametrize("spec", ["n[5-1]", "n[1-", "7878", "a:99999", "http://a:1", "n[0-999999]", "unix:"])
def test_bad_addresses_are_refused(spec):
    with pytest.raises(UsageError):
        expand_addresses([spec])


@given(st.text("n0129[]-,:.", max_size=14))
def test_what_is_accepted_is_stable(spec):
    try:
        addresses = expand_addresses([spec])
    except UsageError as error:
        assert error.remedy
    else:
        assert expand_addresses(addresses) == addresses
