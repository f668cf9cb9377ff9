import copy
import dataclasses
import inspect
import pickle

import pytest

from edgepool.ops.immutable import immutable


@immutable
class Login:
    name: str
    secret: str = dataclasses.field(default="", repr=False)


@immutable
class Guest(Login):
    pass


@immutable(eq=False, kw_only=True)
class Seat:
    row: int


def test_it_compares_hashes_and_prints_by_its_fields():
    login = Login("ada", "1")
    assert len({login, Login("ada", "1"), Login("ada"), Guest("ada", "1")}) == 3
    assert pickle.loads(pickle.dumps(login)) == copy.deepcopy(login) == login != ("ada", "1")
    assert repr(login) == "Login(name='ada')"
    assert Seat(row=1) != Seat(row=1)


def test_its_constructor_is_that_of_a_dataclass():
    @immutable
    class Booking(Seat):
        name: str
        bags: list = dataclasses.field(default_factory=list)

    assert [*inspect.signature(Booking).parameters] == ["name", "bags", "row"]
    assert vars(Booking("ada", row=1)) == {"row": 1, "name": "ada", "bags": []}
    with pytest.raises(TypeError, match=r"Booking.* 'row'"):
        Booking("ada")


def test_it_cannot_be_changed():
    login = Login("ada")
    for name in ("name", "secret", "other"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(login, name, "x")
    with pytest.raises(dataclasses.FrozenInstanceError):
        del login.name
    assert dataclasses.replace(login, secret="2") == Login("ada", "2")
