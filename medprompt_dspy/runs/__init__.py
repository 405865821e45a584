"""The runner, and what it works with: samples, records, folders, forecasts and statistics."""
