"""Deciding whether a reply's answer equals the right one. Graders see only text."""
