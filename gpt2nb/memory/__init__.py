"""Forecasts, plans and measurements of the memory that training takes."""
