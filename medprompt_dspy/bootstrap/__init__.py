"""The teleprompter: filling pools with verified demos."""
