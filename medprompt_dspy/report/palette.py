"""The charts' colours. In a page each gives way to a CSS variable, so that a chart follows the dark theme."""

INK, SOFT, LINE, PAPER, ACCENT, FAINT = "#18202c", "#566173", "#e2e6ec", "#ffffff", "#2458c5", "#b4c7ee"

VARIABLES = {INK: "--ink", SOFT: "--soft", LINE: "--line", PAPER: "--paper", ACCENT: "--accent", FAINT: "--faint"}
