"""Our Hjson and YAML readers against the parsers that DeepSpeed and ArcticTraining use."""

import json
import random

import hjson
import pytest
import yaml

from support.cli import optstate

SCALARS = [None, True, False, 0, -7, 10**14, 0.25, -3e-5, 1.5e300]
SCALARS += ["", "auto", "two words", "true story", "12 monkeys", "a, b", "# no comment", "x // y", "it's", '"quoted"']
SCALARS += ["null", "5", "yes", "{brace", "tab\there", "two\nlines", " padded ", "back\\slash", "\xe9\u4e2d\U0001f600"]


def random_tree(rng, depth=0):
    kind = rng.randrange(4 if depth < 4 else 2) if depth else 3
    if kind < 2:
        return rng.choice(SCALARS)
    items = [random_tree(rng, depth + 1) for _ in range(rng.randrange(5))]
    keys = rng.sample(["a", "key_2", "with space", "co:lon", "\xe9", "#", "-"], len(items))
    return items if kind == 2 else dict(zip(keys, items, strict=True))


WRITERS = {
    "hjson": ("json", hjson.dumps, hjson.loads),
    "json": ("json", json.dumps, hjson.loads),
    "yaml": ("yaml", lambda tree: yaml.safe_dump(tree, allow_unicode=True), yaml.safe_load),
    "flow yaml": ("yaml", lambda tree: yaml.safe_dump(tree, default_flow_style=True), yaml.safe_load),
}


@pytest.mark.parametrize("syntax", WRITERS)
def test_random_documents_read_alike(tmp_path, syntax):
    ending, dump, load = WRITERS[syntax]
    rng = random.Random(0)
    trees = [random_tree(rng) for _ in range(300)]
    # The answer passes on whatever a DeepSpeed-only optimizer is given. YAML writes the repeats as aliases.
    text = dump({"optimizer": {"type": "Lamb", "params": {"trees": trees + trees[:20]}}})
    path = tmp_path / f"config.{ending}"
    path.write_text(text, encoding="utf-8")
    found = json.loads(optstate("config", path, "--json").stdout)["options"]
    assert json.dumps(found) == json.dumps(load(text)["optimizer"]["params"])
