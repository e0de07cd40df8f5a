"""What a row means, however it was saved. `rows.py` makes a `Sample` of it, in these steps:

a row      {"Question": "2 + 2?", "output": "4", "choices": ["4", "5"], "id": 7}

meanings   Its fields become cells: prompt, response and choices. The id is metadata.
rows       The cells tell its shape, whose reader takes out those that it uses.
           It is helped by `messages.py`, `pairs.py` and `tokenized.py`.
extras     Takes out what stands beside a conversation, such as tools and weights.
doubts     What is left may make the row doubtful: the model would not see the choices.
"""
