"""The admin API: its endpoints, and the structs of their requests and replies.

Each endpoint is declared once, in the module of its subject. The daemon builds its route table and
its OpenAPI document from these declarations, and clients pass them to `AdminClient.call`.

Node ids and amounts are decimal text, because they can exceed what a JSON number holds exactly.
Times are Unix seconds. The order of a struct's fields is the order of the members in the JSON, and
its docstring is its description in the OpenAPI document.

Every command imports some of these modules, so they must stay quick to import.
"""
