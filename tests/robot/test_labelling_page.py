"""The labelling page, in Chromium and in Firefox."""

import json
import shutil

import pytest
from browsers import launch_chromium, launch_firefox, wait_until
from collected import add_tracks, read_labels, read_rows, write_tracks

from edge_rgbd.data.dataset import list_crops
from edge_rgbd.robot.collecting.collect import collect

HOSTILE_LABEL = '=1+1, "é" </script><img src=x onerror="document.title=1">'
chromium_only = pytest.mark.parametrize("open_tab", [launch_chromium], indirect=True, ids=["chromium"], scope="module")


class LabellingPage:
    """The page of the directory `root`, in a browser's tab."""

    def __init__(self, tab, root):
        self.tab, self.root = tab, root
        self.reload()

    def reload(self):
        self.tab.navigate((self.root / "index.html").as_uri())
        wait_until(lambda: self.get_text("#progress"))

    def collect_and_reload(self):
        collect(None, self.root)
        self.reload()

    def evaluate_on(self, selector, expression):
        return self.tab.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((x) => {expression})")

    def get_text(self, selector):
        return " ".join(self.evaluate_on(selector, "x.textContent"))

    def get_labels(self):
        return self.evaluate_on(".label", "x.value")

    def find_center(self, selector):
        self.evaluate_on(selector, "x.scrollIntoView({block: 'nearest'})")
        self.tab.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
        (box,) = self.evaluate_on(selector, "x.getBoundingClientRect().toJSON()")
        assert box["width"], f"{selector} is hidden"
        return round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2)

    def click(self, selector, click_count=1):
        self.tab.click_at(*self.find_center(selector), click_count)

    def set_label(self, number, text):
        self.evaluate_on(f'[data-track="{number}"] .label', "[x.focus(), x.select()]")
        self.tab.press_keys("Backspace")
        self.tab.type_text(text)

    def download(self):
        return self.tab.capture_download(lambda: self.click("#save"))

    def save(self):
        shutil.move(self.download(), self.root / "tracks.csv")

    def edit_file(self, old, new):
        text = (self.root / "tracks.csv").read_text("utf-8").replace('"', "")
        assert old in text
        (self.root / "tracks.csv").write_text(text.replace(old, new), "utf-8")


@pytest.fixture(scope="module", params=[launch_chromium, launch_firefox], ids=["chromium", "firefox"])
def open_tab(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("browser")) as function:
        yield function


@pytest.fixture(scope="module")
def tab(open_tab):
    return open_tab()


@pytest.fixture
def page(tab, tmp_path):
    """The page of three similar tracks with ten crops each, which have a proposal and no label."""
    collect(None, root := write_tracks(tmp_path / "data (é) #1", [""] * 3, 10, proposed="mug", looks_like=1))
    tab.activate()
    return LabellingPage(tab, root)


def test_typed_labels_reach_the_dataset_as_text_and_the_browser_then_forgets_them(page):
    wait_until(lambda: page.evaluate_on("img", "x.naturalWidth")[0] == 10)
    page.click('[data-track="1"] .label')
    for text in (HOSTILE_LABEL, "007"):
        page.tab.type_text(text)
        page.tab.press_keys("Enter")
    page.click('[data-track="3"] .unknown')
    page.reload()
    assert page.get_text("#unsaved") == "3 unsaved edits"
    page.save()
    assert (page.get_text("#unsaved"), page.get_text(".track .downloaded").split()) == ("", ["downloaded"] * 3)
    assert [row[1] for row in read_rows(page.root)] == ["label", f"'{HOSTILE_LABEL}", "'007", "_unknown"]
    assert {sample.label for sample in list_crops(page.root).samples} >= {HOSTILE_LABEL, "007"}
    dataset_id = page.tab.evaluate("snapshot.datasetId")
    assert dataset_id in str(page.tab.evaluate("Object.keys(localStorage)"))
    page.collect_and_reload()
    assert page.get_labels() == [HOSTILE_LABEL, "007", "_unknown"]
    assert dataset_id not in str(page.tab.evaluate("Object.keys(localStorage)"))
    assert page.tab.evaluate("document.title") == "edge-rgbd: the tracks of data (é) #1"


@pytest.mark.parametrize("correction", ["cup", ""])
def test_a_correction_after_a_save_survives_collect(page, correction):
    page.set_label(1, "mug")
    page.save()
    page.set_label(1, correction)
    page.reload()
    page.collect_and_reload()
    assert (page.get_labels()[0], page.get_text("#unsaved")) == (correction, "1 unsaved edit")
    page.save()
    assert read_labels(page.root)[0] == correction


@pytest.mark.parametrize(("label_in_file", "is_saved"), [("", True), ("cup", True), ("cup", False)])
def test_a_later_change_to_the_file_overrides_an_edit_unless_the_user_chooses_it(page, label_in_file, is_saved):
    page.set_label(1, "box")
    if is_saved:
        page.save()
    page.set_label(2, "can")
    page.edit_file("\n1,box," if is_saved else "\n1,,", f"\n1,{label_in_file},")
    page.collect_and_reload()
    page.save()
    assert page.get_labels() == read_labels(page.root) == [label_in_file, "can", ""]
    page.click("#apply-conflicts")
    assert page.get_labels() == ["box", "can", ""]


def test_edits_stay_unsaved_until_their_download_is_in_the_directory(page):
    page.set_label(1, "box")
    first_download = page.download()
    page.set_label(2, "can")
    page.download()
    page.collect_and_reload()
    assert (page.get_labels(), page.get_text("#unsaved")) == (["box", "can", ""], "2 unsaved edits")
    shutil.move(first_download, page.root / "tracks.csv")
    page.collect_and_reload()
    assert (page.get_labels(), page.get_text("#unsaved")) == (["box", "can", ""], "1 unsaved edit")


def test_a_page_that_was_open_during_collect_saves_the_new_tracks_and_the_users_cells(page):
    page.set_label(1, "box")
    (page.root / "tracks.csv").write_text("Title\nNote,track,label,,Note\na,1,,b,c\nd,2,can,,\ne,9,gone,,\n")
    add_tracks(page.root, ["cup"])
    expected = read_rows(page.root)
    assert expected[-1] == ["", "10", "", "", "", "", "cup", ""]
    expected[2][2] = "box"
    page.save()
    assert read_rows(page.root) == expected
    assert 10 in page.evaluate_on(".track:has(.new)", "Number(x.dataset.track)")
    assert page.get_text('[data-track="1"] .new') == ""


def test_edits_appear_neither_in_a_copy_nor_in_a_new_dataset_at_the_same_path(page, tmp_path):
    page.set_label(1, "box")
    copy = LabellingPage(page.tab, shutil.copytree(page.root, tmp_path / "copy"))
    assert copy.get_labels() == ["", "", ""]
    page.reload()
    assert page.get_labels() == ["box", "", ""]
    shutil.rmtree(page.root)
    collect(None, write_tracks(page.root, [""] * 3, 10))
    page.click("#save")
    wait_until(lambda: "another dataset" in page.get_text("#message"))
    page.reload()
    assert page.get_labels() == ["", "", ""]


def test_an_edit_does_not_reach_another_object_with_the_same_number_in_a_restored_backup(page, tmp_path):
    backup = shutil.copytree(page.root, tmp_path / "backup")
    add_tracks(page.root, ["cup"])
    page.reload()
    page.set_label(4, "cup")
    shutil.rmtree(page.root)
    add_tracks(backup.rename(page.root), ["can"])
    page.reload()
    assert page.get_labels() == [""] * 4


def test_two_tabs_share_their_edits(page, open_tab):
    page.set_label(1, "box")
    other = LabellingPage(open_tab(), page.root)
    other.set_label(2, "can")
    wait_until(lambda: page.get_labels() == ["box", "can", ""])
    other.save()
    other.edit_file("\n1,box,", "\n1,cup,")
    other.collect_and_reload()
    page.tab.activate()
    page.set_label(3, "mug")
    page.save()
    assert read_labels(page.root) == ["cup", "can", "mug"]
    other.tab.navigate("about:blank")


def test_repeated_clicks_accept_one_proposal_and_each_step_can_be_undone(page):
    position = page.find_center('[data-track="1"] .accept')
    for click_count in (2, 1, 1):
        page.tab.click_at(*position, click_count)
    assert page.get_labels() == ["mug", "", ""]
    page.set_label(2, "cup")
    page.click('[data-track="1"] .copy', click_count=2)
    assert page.get_labels() == ["mug", "cup", "mug"]
    page.click("#undo")
    assert page.get_labels() == ["mug", "cup", ""]
    for expected in (["mug", "", ""], ["", "", ""]):
        page.tab.press_keys("Control", "z")
        assert page.get_labels() == expected
    assert page.get_text("#unsaved") == ""


def test_the_keyboard_drops_a_crop_and_a_dropped_crop_is_always_shown(page):
    page.set_label(1, "box")
    for _ in range(5):
        page.tab.press_keys("Tab")
    page.tab.press_keys("Space")
    page.click('[data-track="1"] .more')
    page.click('[data-track="1"] [value="9"]', click_count=2)
    page.save()
    assert [int(sample.color.stem) for sample in list_crops(page.root).samples] == list(range(1, 9))
    page.collect_and_reload()
    assert page.evaluate_on('[aria-pressed="true"]', "x.value") == ["0", "9"]
    assert page.get_text(".dropped") == "2 of 10 crops dropped"


def test_a_page_of_500_tracks_loads_only_the_crops_in_view_and_labels_a_group_at_once(tab, tmp_path):
    collect(None, add_tracks(tmp_path, ["mug"] * 500))
    page = LabellingPage(tab, tmp_path)
    wait_until(lambda: page.evaluate_on("img", "x.naturalWidth")[0])
    assert sum(page.evaluate_on("img", "x.naturalWidth > 0")) < 100
    page.set_label(1, "cup")
    page.set_label(2, "can")
    page.click('[data-track="2"] .copy')
    page.save()
    assert read_labels(tmp_path) == ["cup"] + ["can"] * 499


# Firefox keeps a separate localStorage for each local file.
@chromium_only
def test_edits_follow_a_directory_that_is_moved(page, tmp_path):
    page.set_label(1, "box")
    assert LabellingPage(page.tab, page.root.rename(tmp_path / "moved")).get_labels() == ["box", "", ""]


# Imitates a busy Chromium, in which localStorage stays empty if the page reads it before the browser has answered.
SLOW_BROWSER = """
let hasAnswered = false, isEmpty;
navigator.locks.query = () => new Promise((resolve) => setTimeout(resolve, 200)).then(() => (hasAnswered = true));
const getItem = Storage.prototype.getItem;
Storage.prototype.getItem = function (key) {
  isEmpty ??= !hasAnswered;
  return isEmpty ? null : getItem.call(this, key);
};
"""


@chromium_only
@pytest.mark.parametrize("script", [SLOW_BROWSER, "delete Navigator.prototype.locks"], ids=["slow", "without locks"])
def test_edits_survive_a_reload_in_a_slow_browser_or_one_without_locks(page, open_tab, script):
    page.set_label(1, "mug")
    (other_tab := open_tab()).page.add_init_script(script)
    assert LabellingPage(other_tab, page.root).get_labels() == ["mug", "", ""]


@chromium_only
def test_a_browser_whose_storage_is_full_says_so_and_still_saves(page, open_tab):
    (other_tab := open_tab()).page.add_init_script("Storage.prototype.setItem = () => { throw new Error('full') }")
    page = LabellingPage(other_tab, page.root)
    page.set_label(1, "mug")
    assert "cannot keep your edits" in page.get_text("#hint")
    page.save()
    assert read_labels(page.root) == ["mug", "", ""]
