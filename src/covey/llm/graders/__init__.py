"""Graders decide whether a reply's answer equals the right one, the *gold* answer. They see only text."""
