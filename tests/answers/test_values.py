import enum

import pydantic
import pytest

from medprompt_dspy.answers.kinds import same_value


class Dose(pydantic.BaseModel):
    drug: str
    amount: float


class Side(enum.Enum):
    LEFT = "left"


@pytest.mark.parametrize(
    "pair",
    [
        ("1,000", "1000.0"),
        ("$1,000.", 1000),
        ("−3", -3.0),
        ("Card arrival.", "card_arrival"),
        ("true", True),
        (Side.LEFT, "Left"),
        (Dose(drug="Aspirin", amount=75), {"amount": "75", "drug": "aspirin"}),
        ('["a", 1]', ["A", 1.0]),
        ({1, 2}, {2, 1}),
    ],
)
def test_same(pair):
    assert same_value(*pair)


@pytest.mark.parametrize(
    "pair",
    [
        ("Rh+", "Rh-"),
        ("A", ""),
        ("Vitamin A", "Vitamin"),
        ("1,5", "15"),
        (".5", "5"),
        ("-3", "3"),
        (True, 1),
        ([1, 2], [2, 1]),
        ("C", "C++"),
    ],
)
def test_different(pair):
    assert not same_value(*pair)
