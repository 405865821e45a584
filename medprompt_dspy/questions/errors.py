"""What is wrong with a file of questions."""


class QuestionFileError(ValueError):
    """The message names the file, the row and the cause."""


class RowError(ValueError):
    """One row is invalid, and the rest may still be used."""
