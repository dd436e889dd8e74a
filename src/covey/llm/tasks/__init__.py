"""Language tasks. They see only text, and import no framework until they are opened.

`protocol` defines a task. A new task subclasses `generated.Generated` if it generates its problems, or else
`protocol.LanguageTaskSettings`, and gets its name in `covey.catalog`.
"""
