"""Cures a build that fails, or an engine that is wrong, where no rule foresaw it."""
