"""The last step of a source, which decodes its rows, and the stages that a `Pipeline` adds."""
