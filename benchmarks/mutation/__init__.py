"""How many mechanically made faults the doctor finds, so that nobody chooses the faults."""
