"""Writers for comps, passes, renders and previews."""
