"""A build without RocksDB links, has the RAM tier, and says what the SSD tier needs."""

import subprocess

from support.paths import BUILD, ROOT

PROGRAM = r"""
#include <stdio.h>
#include "optstate/table.h"
int main(void) {
    optstate_table_options options = {.dim = 4, .path = "rows", .settings.hyper = optstate_table_default_hyper()};
    optstate_table *table;
    optstate_error error;
    if (optstate_has_rocksdb() || optstate_table_create(&options, &table, &error) != OPTSTATE_OK) {
        return 1;
    }
    optstate_table_destroy(table);
    options.tier = OPTSTATE_TABLE_SSD;
    return optstate_table_create(&options, &table, &error) != OPTSTATE_UNSUPPORTED || puts(error.message) < 0;
}
"""


def test_the_ssd_tier_says_that_it_needs_rocksdb(tmp_path):
    (tmp_path / "main.c").write_text(PROGRAM)
    sources = [source for source in ROOT.glob("src/**/*.c") if "OST_HAVE_ROCKSDB" in source.read_text()]
    flags = ["-D_GNU_SOURCE", "-I", ROOT / "include", "-I", ROOT / "src"]
    libraries = [BUILD / "liboptstate.a", "-lxxhash", "-lpthread", "-lm"]
    subprocess.run(["cc", *flags, "main.c", *sources, *libraries, "-o", "main"], cwd=tmp_path, check=True)
    said = subprocess.run([tmp_path / "main"], cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert "built without it; install librocksdb-dev" in said
    assert not (tmp_path / "rows").exists()
