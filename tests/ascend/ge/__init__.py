"""A model of CANN's graph engine (GE): its graphs, their execution and their hazards."""
