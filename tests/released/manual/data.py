from pathlib import Path

import gdsl

Path("edges.csv").write_text("from,to\nann,bob\nbob,cy\n")
Path("features.csv").write_text("id;age;team\ncy;30,5;red\nann;41;blue\nbob;27;red\n")
Path("labels.csv").write_text("id,label\nbob,buyer\nann,seller\n")

data = gdsl.load_dataset("edges.csv", features="features.csv", labels="labels.csv")
assert data.ids.tolist() == ["ann", "bob", "cy"]
assert data.feature_names == ("age", "team=blue", "team=red")
assert data.y.tolist() == [1, 0, -1] and data.class_names == ("buyer", "seller")
print(*data.notes, sep="\n")
