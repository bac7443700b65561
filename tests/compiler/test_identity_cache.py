import weakref

import numpy as np

from gdsl.native.identity import IdentityCache


def test_an_entry_goes_with_its_owner_even_after_it_was_replaced_or_removed():
    cache, a, b = IdentityCache(), np.ones(3), np.ones(3)
    cache.keep(a, "first"), cache.keep(b, "other"), cache.keep(a, "second")
    assert cache == {id(a): "second", id(b): "other"}
    del a
    assert cache.pop(id(b)) == "other" and not cache
    assert cache.keep(b, "again") == "again"
    del b
    assert not cache


def test_values_go_with_the_cache_while_their_owner_lives():
    cache, owner = IdentityCache(), np.ones(3)
    value = weakref.ref(cache.keep(owner, np.zeros(3)))
    assert value() is not None
    del cache
    assert value() is None
