"""The search for inputs on which two models part: other shapes, edge values, later steps and second calls."""
