"""The compiler's passes. Each is a plain function; `parcomp.pipeline` puts them in order."""
