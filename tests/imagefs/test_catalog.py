import random

import pytest

from dsec_imagefs import events
from dsec_imagefs.catalog import IMPORT_HOLD, WRITER_SILENCE, Catalog
from dsec_schemas.images import ImageConfig


class History:
    def __init__(self):
        self.catalog = Catalog()
        self.now = 0.0

    def add(self, kind, project="p", **fields):
        event = kind(at=self.now, **fields)
        self.catalog.apply(self.catalog.sequence + 1, project, events.parse(event.model_dump_json()))
        return self.catalog.outcomes[project, event.id]

    def begin(self, writer, project="p"):
        self.add(events.Writing, project, id=writer, writer=writer, node="n0")

    def end(self, writer, digest, blobs=(), project="p"):
        layer = events.Layer(
            digest=digest, size=1, index=f"{writer}.index", index_size=1, index_sha256="", blobs=blobs, hooks=[]
        )
        return self.add(events.Written, project, writer=writer, holder=writer, layer=layer)

    def tag(self, name, layers, holder="", project="p", **fields):
        layers = [layer * 64 for layer in layers]
        return self.add(events.Tagged, project, holder=holder, name=name, layers=layers, config=ImageConfig(), **fields)

    def sweep(self, project="p", seen=None):
        layers = list(self.catalog.projects[project].layers)
        self.add(events.Swept, project, layers=layers, seen=self.catalog.sequence if seen is None else seen)


@pytest.fixture
def history():
    """With the layer "aaa...", tagged `x:1`."""
    made = History()
    made.begin("w")
    made.end("w", "a" * 64, ["w.0"])
    assert made.tag("x:1", "a", holder="w") is None
    return made


def test_a_project_neither_sees_nor_uses_nor_collects_the_images_of_another(history):
    digest = history.catalog.lookup("p", "x:1").digest
    assert history.catalog.lookup("p", f"x@sha256:{digest}")
    assert not history.catalog.lookup("q", "x:1") and not history.catalog.lookup("q", f"x@{digest}")
    assert history.tag("stolen:1", "a", project="q").kind == "NotFound"
    history.add(events.Untagged, name="x:1")
    history.add(events.Swept, "q", layers=["a" * 64], seen=99)
    assert history.catalog.garbage(["w.0"]) == []


def test_a_resent_event_does_not_undo_a_later_one(history):
    history.tag("y:1", "a", id="once")
    history.add(events.Untagged, name="y:1")
    assert history.tag("y:1", "a", id="once") is None
    assert not history.catalog.lookup("p", "y:1")


def test_a_sweep_spares_what_was_let_go_after_it_looked(history):
    seen = history.catalog.sequence
    history.add(events.Untagged, name="x:1")
    history.sweep(seen=seen)
    assert history.catalog.garbage(["w.0"]) == []
    history.sweep()
    assert history.catalog.garbage(["w.0", "w.index"]) == ["w.0", "w.index"]


def test_an_abandoned_import_is_collected_in_the_end(history):
    history.begin("silent")
    history.begin("untagged")
    history.end("untagged", "b" * 64, ["untagged.0"])
    history.sweep()
    assert history.catalog.garbage(["silent.0", "untagged.0"]) == []
    history.now += max(IMPORT_HOLD, WRITER_SILENCE) + 1
    history.sweep()
    assert history.catalog.garbage(["silent.0", "untagged.0"]) == ["silent.0", "untagged.0"]
    assert history.add(events.Writing, writer="silent", node="n0") and history.end("silent", "c" * 64, ["silent.0"])


@pytest.mark.parametrize("seed", range(30))
def test_gc_never_deletes_what_a_layer_needs(seed):
    choose, history = random.Random(seed), History()
    catalog, store, writers, doomed = history.catalog, set(), {}, []
    for step in range(300):
        history.now += choose.choice([0, 1, 1, 100, 3000])
        project = choose.choice("pq")
        match choose.randrange(7):
            case 0:
                history.begin(f"w{step}", project)
                writers[f"w{step}"] = project, [f"w{step}.0"]
                store.add(f"w{step}.0")
            case 1 if writers and catalog.layers:
                choose.choice(list(writers.values()))[1].extend(choose.choice(list(catalog.layers.values())).blobs)
            case 2 if writers:
                project, blobs = writers.pop(writer := choose.choice(list(writers)))
                store.add(f"{writer}.index")
                digest = choose.choice("abcdef")
                if not history.end(writer, digest * 64, blobs, project):
                    assert history.tag(f"t:{step % 2}", digest, writer, project) is None
            case 3:
                history.add(events.Untagged, project, name=f"t:{step % 2}")
            case 4:
                history.sweep(project)
                doomed += catalog.garbage(sorted(store))
            case 5 if doomed:
                store.difference_update(doomed)
            case 6 if store and step % 5 == 0:
                history.add(events.Damaged, key=choose.choice(sorted(store)))
        for owner in catalog.projects.values():
            assert all(layer in catalog.layers for image in owner.images.values() for layer in image.layers)
        assert all(store.issuperset(layer.keys) for layer in catalog.layers.values())
    assert doomed
