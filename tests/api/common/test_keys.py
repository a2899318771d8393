import re

import anyio
import pytest

from engine.api.common.keys import LOCAL_USER, Keys, User
from engine.cli import main
from engine.records.errors import StartupError
from tests.server import until

CLEAN = '[users.ada]\nkey = "tml-secret-a"\nadmin = true\n[users.bob-2]\nkey = "tml-secret-b"\n'


def keys_from(tmp_path, content):
    file = tmp_path / "keys.toml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Keys(file)


def test_without_a_file_every_tml_key_is_the_same_admin():
    keys = Keys(None)
    assert keys.user("tml-a") == keys.user("tml-b") == LOCAL_USER
    assert LOCAL_USER.admin
    assert keys.user("sk-a") is None


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n# our team\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.rstrip(),
        CLEAN.replace('"', "'"),
        CLEAN.replace('"tml-secret-a"', '" tml-secret-a "'),
    ],
)
def test_a_file_works_as_people_save_it(tmp_path, content):
    keys = keys_from(tmp_path, content)
    assert keys.user("tml-secret-a") == User("ada", admin=True)
    assert keys.user("tml-secret-b") == User("bob-2", admin=False)
    assert [keys.user(key) for key in ("tml-secret", "tml-secret-ab", "tml-é", "")] == [None] * 4


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "users: Field required"),
        ("[users]", "at least 1 item"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace('"tml-secret-a"', "tml-secret-a"), "not valid TOML.*line 2"),
        (CLEAN.replace('"tml-secret-a"', "“tml-secret-a”"), "not valid TOML.*line 2"),
        (CLEAN.replace("tml-secret-b", "secret-b"), "users.bob-2.key: .*tml-"),
        (CLEAN.replace("secret-b", "secret-a"), "gives ada and bob-2 the same key"),
        (CLEAN.replace("admin", "is_admin"), "users.ada.is_admin: Extra"),
        (CLEAN.replace("true", '"sometimes"'), "users.ada.admin"),
        (CLEAN.replace("users.", "user."), "users: Field required"),
        ('[users]\nada = "tml-secret-a"', "users.ada"),
        ('[users]\ntml-secret-a = "ada"', "users.tml-…"),
        ("[users.tml-secret-a]\n[users.tml-secret-a]", "not valid TOML"),
        (CLEAN.replace("ada", "ann@x.org"), r'line 1.*quote a name .* \[users."ann@x.org"\]'),
        (CLEAN.replace("ada", "ann.lee"), r'quote a name .* \[users."ann.lee"\]'),
        (CLEAN.replace("ada", "Zoë Lee"), r'quote a name .* \[users."Zoë Lee"\]'),
        (CLEAN + "weight = 0", "users.bob-2.weight: .*greater"),
        (CLEAN + "weight = nan", "users.bob-2.weight: .*finite"),
        (CLEAN + 'max_disk_gb = "5 GB"', "users.bob-2.max_disk_gb: .*number"),
    ],
)
def test_a_wrong_file_gets_one_line_with_the_cause_and_no_key(tmp_path, content, cause):
    with pytest.raises(StartupError, match=cause) as caught:
        keys_from(tmp_path, content)
    assert "secret" not in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"absent\.toml cannot be read: No such file"):
        Keys(tmp_path / "absent.toml")


def test_a_user_has_the_servers_limits_unless_the_file_gives_others(tmp_path):
    keys = keys_from(tmp_path, CLEAN + "weight = 2.5\nfull_fine_tuning = false\nmax_disk_gb = 7\n")
    ada, bob = keys.allowance("ada"), keys.allowance("bob-2")
    assert (ada.weight, ada.full_fine_tuning, ada.max_disk_gb) == (1, True, None)
    assert (bob.weight, bob.full_fine_tuning, bob.max_disk_gb, bob.max_queued_gb) == (2.5, False, 7, None)
    assert "secret" not in repr(bob)


@pytest.mark.anyio
async def test_edits_are_followed_and_a_broken_one_keeps_the_old_keys(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.api.common.keys._POLL_S", 0.01)
    keys, file = keys_from(tmp_path, CLEAN), tmp_path / "keys.toml"
    async with anyio.create_task_group() as watching:
        watching.start_soon(keys.watch)
        for spoil, cause in [(lambda: file.write_text(CLEAN + "weight ="), "line 6|end of"), (file.unlink, "No such")]:
            spoil()
            await until(lambda cause=cause: re.search(cause, keys.problem or ""))
            assert keys.user("tml-secret-b")
        file.write_text(CLEAN.replace("secret-b", "secret-c") + "weight = 3")
        await until(lambda: keys.problem is None)
        watching.cancel_scope.cancel()
    assert (keys.user("tml-secret-b"), keys.user("tml-secret-c").name) == (None, "bob-2")
    assert keys.allowance("bob-2").weight == 3


COMMENTED = """# the lab
[users.ada]  # on leave
key = "tml-secret-a"  # her laptop
weight = 2

# guests
[users.bob]
key = "tml-secret-b"
"""


@pytest.fixture
def edit(tmp_path, capsys):
    def edit(*words):
        capsys.readouterr()  # what a server would have logged
        main(["keys", *words, "--api-keys-file", str(tmp_path / "keys.toml")])
        return capsys.readouterr().out.strip(), Keys(tmp_path / "keys.toml")

    return edit


@pytest.mark.parametrize(
    "content",
    [
        COMMENTED,
        "\ufeff" + COMMENTED.rstrip().replace("\n", "\r\n"),
        '# the lab\n[users]\nada = {key = "tml-secret-a", weight = 2}  # on leave\n',
        '# the lab\nusers.ada.key = "tml-secret-a"\nusers.ada.weight = 2  # on leave\n',
        'users = {ada = {key = "tml-secret-a", weight = 2}}  # on leave\n',
    ],
)
def test_adding_and_revoking_keep_the_rest_of_the_file(tmp_path, edit, content):
    keys_from(tmp_path, content)
    (tmp_path / "keys.toml").chmod(0o640)
    name = 'ann "A" lee@x.org'
    key, keys = edit("add", name, "--admin", "--max-disk-gb", "5", "--no-full-fine-tuning")
    assert keys.user(key) == User(name, admin=True)
    assert (keys.allowance(name).max_disk_gb, keys.allowance(name).full_fine_tuning) == (5, False)

    _, keys = edit("revoke", "ada")
    assert keys.user("tml-secret-a") is None and keys.user(key)
    new, keys = edit("add", "ada")
    assert (keys.user("tml-secret-a"), keys.user(new).name, keys.allowance("ada").weight) == (None, "ada", 2)

    written = (tmp_path / "keys.toml").read_bytes().decode()
    assert re.findall("#[^\r\n]*", written) == re.findall("#[^\r\n]*", content)
    assert written.count("\r\n") == (written.count("\n") if "\r" in content else 0)
    assert (tmp_path / "keys.toml").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o666, 0o600), (0o640, 0o640), (0o400, 0o400)])
@pytest.mark.parametrize("use", [Keys, lambda file: main(["keys", "add", "eve", "--api-keys-file", str(file)])])
def test_a_file_that_every_account_can_read_is_closed_to_them(tmp_path, use, before, after):
    (file := tmp_path / "keys.toml").write_text(CLEAN)
    file.chmod(before)
    use(file)
    assert file.stat().st_mode & 0o777 == after


def test_the_first_user_begins_a_private_file_and_can_be_revoked(tmp_path, edit):
    key, keys = edit("add", "ada")
    assert keys.user(key) == User("ada", admin=False)
    assert (tmp_path / "keys.toml").stat().st_mode & 0o777 == 0o600
    assert edit("revoke", "ada")[1].user(key) is None


@pytest.mark.parametrize(
    ("content", "words", "cause"),
    [
        (CLEAN, ["add", "ada"], "has a key .* revoke it first"),
        (CLEAN, ["add", "eve", "--weight", "0"], "--weight is '0'"),
        (CLEAN, ["add", "tml-secret-c"], "does not start with tml-"),
        (CLEAN, ["revoke", "tml-secret-a"], "no user 'tml-…': its users are ada, bob-2"),
        (CLEAN + "oops", ["add", "eve"], "not valid TOML"),
    ],
)
def test_a_refused_edit_leaves_the_file_alone(tmp_path, edit, content, words, cause):
    (tmp_path / "keys.toml").write_text(content)
    with pytest.raises(SystemExit, match=cause):
        edit(*words)
    assert [file.read_text() for file in tmp_path.iterdir()] == [content]
