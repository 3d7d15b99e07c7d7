"""The whole models of `fatops bench --networks`. cases.json lists them."""
