import io
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from rigs.bundles import ERROR_MESSAGE_BY_FAULT, copy_bundle, corrupt_bundle
from rigs.waiting import wait_until
from shoutwatch.cli import main
from shoutwatch.config import load_config
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.errors import ShoutwatchError
from shoutwatch.model_store import (
    SELECTION_PATH,
    ModelWatcher,
    choose_bundle,
    install_model,
    read_running_version,
    rollback_model,
)
from shoutwatch.provisioning import transfer


@pytest.fixture
def settings(tmp_path):
    return load_config(None, {"state": tmp_path / "state"})


def make_bundle_files(directory, fault=None):
    return {path.name: path.read_bytes() for path in copy_bundle(directory, fault).iterdir()}


def load_active_bundle(settings):
    return choose_bundle(None, settings.state)


def test_keeps_one_model_for_rollback(tmp_path, settings):
    for name in "abc":
        install_model(make_bundle_files(tmp_path / name), settings)
    assert load_active_bundle(settings).name == "c"
    assert len(list(settings.state.glob("models/bundle-*"))) == 2
    assert rollback_model(settings).name == load_active_bundle(settings).name == "b"
    with pytest.raises(ShoutwatchError, match="no previous"):
        rollback_model(settings)


def test_repeated_install_keeps_previous_model(tmp_path, settings):
    new_files = make_bundle_files(tmp_path / "new")
    install_model(new_files, settings)
    install_model(new_files, settings)
    assert rollback_model(settings).version == load_bundle("default").version


@pytest.mark.parametrize("fault", ERROR_MESSAGE_BY_FAULT)
def test_rejects_and_removes_invalid_bundle(tmp_path, settings, fault):
    install_model(make_bundle_files(tmp_path / "good"), settings)
    with pytest.raises(ShoutwatchError, match=ERROR_MESSAGE_BY_FAULT[fault]):
        install_model(make_bundle_files(tmp_path / "bad", fault), settings)
    assert load_active_bundle(settings).name == "good"
    assert len(list(settings.state.glob("models/bundle-*"))) == 1


@pytest.mark.parametrize("fault", ERROR_MESSAGE_BY_FAULT)
def test_skips_bundle_corrupted_on_disk(tmp_path, settings, fault):
    old_bundle, new_bundle = (
        install_model(make_bundle_files(tmp_path / name), settings) for name in ("old", "new")
    )
    corrupt_bundle(new_bundle.directory, fault)
    assert load_active_bundle(settings).name == "old"
    corrupt_bundle(old_bundle.directory, fault)
    assert load_active_bundle(settings).version == load_bundle("default").version


def test_rollback_skips_corrupt_bundle(tmp_path, settings):
    install_model(make_bundle_files(tmp_path / "old"), settings)
    corrupt_bundle(
        install_model(make_bundle_files(tmp_path / "corrupt"), settings).directory, "flipped"
    )
    install_model(make_bundle_files(tmp_path / "new"), settings)
    assert rollback_model(settings).name == "old"


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1, "current": "x"}'])
def test_unreadable_selection_falls_back_to_default(tmp_path, settings, text):
    install_model(make_bundle_files(tmp_path / "new"), settings)
    (settings.state / SELECTION_PATH).write_text(text)
    assert load_active_bundle(settings).version == load_bundle("default").version


def test_install_waits_for_running_sensor(tmp_path, settings):
    with closing(ModelWatcher(None, settings.state)) as watcher, ThreadPoolExecutor() as pool:
        assert watcher.poll() is None
        install_future = pool.submit(install_model, make_bundle_files(tmp_path / "new"), settings)
        assert wait_until(watcher.poll).name == "new"
        assert install_future.result().version == read_running_version(settings.state)
    assert read_running_version(settings.state) is None


def test_install_reverts_on_timeout(tmp_path, settings):
    pinned_watcher = closing(ModelWatcher("paper", settings.state))
    with pinned_watcher, pytest.raises(ShoutwatchError, match="did not load"):
        install_model(make_bundle_files(tmp_path / "new"), settings, timeout_s=0)
    assert load_active_bundle(settings).version == load_bundle("default").version


def test_install_fails_when_config_pins_model(tmp_path, capsys):
    (tmp_path / "sensor.toml").write_text('model = "paper"\nstate = "state"')
    assert main(["model", "install", "default", "--config", str(tmp_path / "sensor.toml")]) == 1
    assert "remove that line" in capsys.readouterr().err


def test_packs_only_manifest_files(tmp_path):
    expected_files = make_bundle_files(tmp_path / "new")
    expected_files.pop("README.md", None)
    (tmp_path / "new/private.wav").write_bytes(b"audio")
    assert (
        transfer.unpack_bundle(io.BytesIO(transfer.pack_bundle(load_bundle(tmp_path / "new"))))
        == expected_files
    )


def test_unpack_skips_paths_and_links():
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name in "./kept", "../up", "/top", "in/side", "..":
            archive.addfile(tarfile.TarInfo(name))
        link = tarfile.TarInfo("link")
        link.type = tarfile.SYMTYPE
        link.linkname = "kept"
        archive.addfile(link)
    assert transfer.unpack_bundle(io.BytesIO(stream.getvalue())) == {"kept": b""}


def test_rejects_truncated_archive():
    with pytest.raises(ShoutwatchError, match="whole tar"):
        transfer.unpack_bundle(io.BytesIO(transfer.pack_bundle(load_bundle("paper"))[:9000]))


def test_install_waits_for_all_unpinned_sensors(settings):
    with (
        closing(ModelWatcher(None, settings.state)) as first_watcher,
        closing(ModelWatcher(None, settings.state)) as second_watcher,
        closing(ModelWatcher("open", settings.state)),
        ThreadPoolExecutor() as pool,
    ):
        install_future = pool.submit(install_model, "paper", settings)
        wait_until(first_watcher.poll)
        assert second_watcher.bundle.version in read_running_version(settings.state)
        wait_until(second_watcher.poll)
        assert install_future.result().version == read_running_version(settings.state)
