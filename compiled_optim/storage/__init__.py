"""How a value is kept between steps."""
