"""How large values are, on this data and on other inputs, and where their digits matter."""
