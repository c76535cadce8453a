"""Image filters, morphology, alpha operations, color conversion and rectangles."""
