import configparser
import lzma
import os
import shutil
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from rigs.bundles import copy_bundle
from rigs.disk_image import CMDLINE, ROOT_OFFSET_MB, make_base_image, unpack_image
from rigs.sshd import generate_ssh_key
from shoutwatch.detection.bundle import compute_sha256, load_bundle
from shoutwatch.package_data import get_data_directory
from shoutwatch_tools.cli import main
from shoutwatch_tools.deployment import packages
from shoutwatch_tools.deployment.packages import build_sensor_wheel

CONFIG = 'id = "Back_yard"\n[mqtt]\nbroker = "mqtt://127.0.0.1"\npassword_file = \'a "b" é\'\n'
SETUP_DIRECTORY = "var/lib/shoutwatch-setup"


@pytest.fixture
def image_cli(tmp_path, monkeypatch):
    """Run `image` in a directory with a config and a populated download cache."""
    directory = tmp_path / "odd ?@@ name"
    for release in packages.RELEASES:
        cache_directory = packages.get_cache_directory(release, directory / "cache")
        cache_directory.mkdir(parents=True)
        (cache_directory / f"for-{release}.whl").touch()
    (directory / "sensor.toml").write_text(CONFIG)
    (directory / 'a "b" é').write_text("broker secret")
    (directory / "wifi.txt").write_text("wifi secret\\\n", newline="\r\n")
    monkeypatch.chdir(directory)
    # Building the real wheel takes seconds, and has its own tests.
    monkeypatch.setattr(packages, "build_sensor_wheel", lambda: ("shoutwatch-0.whl", b""))
    default_arguments = [
        "image",
        "--config",
        "sensor.toml",
        "--out",
        "out.img",
        "--cache",
        "cache",
        "--base",
    ]
    return lambda base_image, *options: main(
        [*default_arguments, *map(str, [base_image, *options])]
    )


@pytest.fixture(scope="module")
def base_image(tmp_path_factory):
    return make_base_image(tmp_path_factory.mktemp("base"))


def unpack_output_image(tmp_path):
    Path("out.img").rename(tmp_path / "out.img")
    return unpack_image(tmp_path / "out.img", tmp_path / "card")


def get_file_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_applies_all_options_to_image(tmp_path, image_cli, base_image):
    before = compute_sha256(base_image)
    key = generate_ssh_key(tmp_path / "key")
    model = copy_bundle(tmp_path / "site")
    wifi = ["--wifi", "Café; 1", "--wifi-country", "de", "--wifi-password-file", "wifi.txt"]
    other_options = [
        "--hostname",
        "porch",
        "--ssh-key",
        key,
        "--ntp",
        "time.lan",
        "--i2s",
        "--model",
        model,
    ]
    assert image_cli(base_image, *wifi, *other_options, "--force") == 0
    boot, root = unpack_output_image(tmp_path)
    assert compute_sha256(base_image) == before
    options = "cfg80211.ieee80211_regdom=DE brcmfmac.feature_disable=0x2282000"
    assert (boot / "cmdline.txt").read_text() == f"{CMDLINE} {options}\n"
    assert (root / "etc/systemd/system/userconfig.service").readlink() == Path("/dev/null")
    expected_overlay = "\n[all]\ndtparam=i2s=on\ndtoverlay=googlevoicehat-soundcard\n"
    assert (boot / "config.txt").read_text() == "[pi5]\narm_boost=1" + expected_overlay
    assert (root / "etc/hostname").read_text() == "porch\n"
    assert (root / "etc/hosts").read_text().split() == [
        "127.0.0.1",
        "localhost",
        "127.0.1.1",
        "porch",
    ]
    assert "NTP=time.lan" in (root / "etc/systemd/timesyncd.conf.d/shoutwatch.conf").read_text()
    assert (root / SETUP_DIRECTORY / "authorized_keys").read_text() == key.read_text()
    assert load_bundle(root / SETUP_DIRECTORY / "model").version == load_bundle(model).version
    assert "=true" in (root / "var/lib/NetworkManager/NetworkManager.state").read_text()
    path = root / "etc/NetworkManager/system-connections/shoutwatch.nmconnection"
    profile = configparser.ConfigParser()
    profile.read(path)
    assert bytes(map(int, profile["wifi"]["ssid"].split(";")[:-1])).decode() == "Café; 1"
    assert profile["wifi-security"]["psk"] == r"wifi\ssecret\\"
    assert (
        get_file_mode(path),
        get_file_mode(root / SETUP_DIRECTORY),
        get_file_mode(tmp_path / "out.img"),
    ) == (0o600, 0o700, 0o600)
    assert b"secret" not in (tmp_path / "out.img").read_bytes()[: ROOT_OFFSET_MB << 20]


@pytest.mark.parametrize("release", packages.RELEASES)
def test_compressed_base_gets_release_packages_and_no_ssh(tmp_path, image_cli, release):
    compressed_path = tmp_path / "base.img.xz"
    compressed_path.write_bytes(
        lzma.compress(make_base_image(tmp_path, release).read_bytes(), preset=0)
    )
    assert image_cli(compressed_path) == 0
    boot, root = unpack_output_image(tmp_path)
    assert (root / SETUP_DIRECTORY / f"packages/for-{release}.whl").exists()
    assert (root / SETUP_DIRECTORY / "config/shoutwatch.toml").read_text() == CONFIG
    assert (root / SETUP_DIRECTORY / 'config/a "b" é').read_text() == "broker secret"
    assert (root / "etc/hostname").read_text() == "back-yard\n"
    link = root / "etc/systemd/system/multi-user.target.wants/shoutwatch-firstboot.service"
    unit = (root / link.readlink().relative_to("/")).read_text()
    assert (root / unit.split("ExecStart=/bin/bash /")[1].split()[0]).is_file()
    assert (
        not (root / "etc/ssh").exists()
        and not (root / SETUP_DIRECTORY / "authorized_keys").exists()
    )
    assert (boot / "cmdline.txt").read_text() == CMDLINE + "\n"


def test_excludes_unlisted_files(tmp_path, image_cli, monkeypatch):
    for name in "models", "deploy":
        shutil.copytree(get_data_directory(name), tmp_path / name)
    for path in "models/stray.wav", "models/default/stray.wav", "deploy/stray.toml":
        (tmp_path / path).write_text("private")
    for module in "packages", "image":
        monkeypatch.setattr(
            f"shoutwatch_tools.deployment.{module}.get_data_directory", tmp_path.joinpath
        )
    monkeypatch.setattr(packages, "build_sensor_wheel", build_sensor_wheel)
    assert image_cli(make_base_image(tmp_path, size_mb=64)) == 0
    setup = unpack_output_image(tmp_path)[1] / SETUP_DIRECTORY
    wheel = zipfile.ZipFile(next(setup.glob("packages/shoutwatch-*.whl")))
    names = " ".join([*wheel.namelist(), *(path.name for path in setup.rglob("*"))])
    assert "stray" not in names
    assert "voices/background.json" in names and "shoutwatch@.service" in names


def test_overwrites_only_sensor_images(image_cli, base_image):
    shutil.copy(base_image, "other.img")
    assert [
        image_cli(base_image),
        image_cli(base_image),
        image_cli(base_image, "--out", "other.img"),
    ] == [0, 0, 2]


def test_wheel_contains_sensor_without_tools(tmp_path):
    name, data = build_sensor_wheel()
    (tmp_path / name).write_bytes(data)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    subprocess.run(
        [*pip, "--no-compile", "--target", tmp_path / "site", tmp_path / name], check=True
    )
    code = "import shoutwatch.detection.bundle as b; print(b.load_bundle('default').directory)"
    bundle_directory = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path / "site", text=True
    )
    assert bundle_directory.startswith(str(tmp_path / "site/shoutwatch/models"))
    assert (tmp_path / "site/bin/shoutwatch").exists()
    assert not any("tools" in name for name in zipfile.ZipFile(tmp_path / name).namelist())
    assert any(name.startswith("ai-edge-litert") for name in packages.list_requirements())
    assert [name[:11] for name in packages.list_requirements("alsa")] == ["pyalsaaudio"]
    assert [name[:7] for name in packages.list_requirements("notify")] == ["apprise"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--out", "cache"], "not a device or a directory"),
        (["--out", "sensor.toml"], "must not be"),
        (["--out", "wifi.txt"], "not written by this command"),
        (["--out", "out.img.xz"], "not compressed"),
        (["--out", "nowhere/out.img"], "no such directory"),
        (["--hostname", "two words"], "host name"),
        (["--ntp", "a\nb"], "--ntp"),
        (["--wifi", "home"], "--wifi-country"),
        (["--wifi", "home", "--wifi-country", "UK", "--wifi-password-file", "wifi.txt"], "GB"),
        (["--wifi", "home", "--wifi-country", "GB", "--wifi-password-file", "sensor.toml"], "8 to"),
        (["--ssh-key", "wifi.txt"], "not OpenSSH"),
        (["--model", "cache"], "not a model"),
        (["--model", "paper"], "nothing shows that it finds shouts"),
    ],
)
def test_reports_invalid_option(image_cli, base_image, capsys, options, expected_message):
    assert image_cli(base_image, *options) != 0
    assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ('speakers = "nobody"', "empty directory"),
        ('mqtt.password_file = "missing"', "not beside it"),
        ('mqtt.password_file = "/var/lib/shoutwatch/secret"', "not in the image"),
    ],
)
def test_rejects_config_invalid_at_first_boot(
    image_cli, base_image, capsys, line, expected_message
):
    Path("nobody").mkdir()
    Path("sensor.toml").write_text(line)
    assert image_cli(base_image) == 2
    assert expected_message in capsys.readouterr().err


def test_rejects_private_or_truncated_key(tmp_path, image_cli, base_image, capsys):
    public_key = generate_ssh_key(tmp_path / "key")
    assert image_cli(base_image, "--ssh-key", tmp_path / "key") == 2
    assert "private key" in capsys.readouterr().err
    public_key.write_text(public_key.read_text()[:60])
    assert image_cli(base_image, "--ssh-key", public_key) == 2


def test_rejects_base_or_special_file_as_output(tmp_path, image_cli, base_image):
    os.mkfifo(tmp_path / "special")
    for target in base_image, tmp_path / "special":
        (link := tmp_path / f"to-{target.name}").symlink_to(target)
        assert image_cli(base_image, "--out", link) == 2


def truncate_file(path, size_bytes):
    os.truncate(path, size_bytes)
    return path


def make_truncated_xz_image(directory):
    (directory / "base.img.xz").write_bytes(
        lzma.compress(make_base_image(directory).read_bytes(), preset=0)
    )
    return truncate_file(directory / "base.img.xz", 5000)


@pytest.mark.parametrize(
    ("image_factory", "expected_message"),
    [
        (lambda directory: make_base_image(directory, "bullseye"), "bullseye"),
        (
            lambda directory: make_base_image(directory, multiarch_triplet="arm-linux-gnueabihf"),
            "32-bit",
        ),
        (lambda directory: truncate_file(make_base_image(directory), 9 << 20), "download it again"),
        (
            lambda directory: truncate_file(make_base_image(directory), 0),
            "not a Raspberry Pi OS image",
        ),
        (make_truncated_xz_image, "download it again"),
    ],
)
def test_rejects_invalid_base_without_output(
    tmp_path, image_cli, capsys, image_factory, expected_message
):
    before = set(Path().iterdir())
    assert image_cli(image_factory(tmp_path)) == 1
    assert expected_message in capsys.readouterr().err
    assert set(Path().iterdir()) == before


def test_reports_full_root_partition(tmp_path, image_cli, capsys):
    (next(tmp_path.glob("*/cache/trixie*")) / "large.whl").write_bytes(b"x" * (9 << 20))
    assert image_cli(make_base_image(tmp_path, size_mb=8)) == 1
    assert "cannot write" in capsys.readouterr().err
