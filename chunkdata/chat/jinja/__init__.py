r"""Ids and masks from any Jinja chat template.

A template does not say what the model generates, so we ask it. The steps have a file each:

    a row      user: "Hi {you}"    assistant: "Hello<|im_end|>"

    skeleton   Split the row into a skeleton, (user, assistant), and its values, the two texts.

    sketching  Render numbered stand-ins in the values' place, and refuse the row if one is lost.
                   <|im_start|>user\n[0]<|im_end|>\n<|im_start|>assistant\n[1]<|im_end|>\n

    grammar    The text after a sample answer shows which marker stops a turn: <|im_end|>.

    turns      Render the generation prompt for the messages before each answer.
                   <|im_start|>user\n[0]<|im_end|>\n<|im_start|>assistant\n
               The turn starts where that ends, and runs through the next stop marker.
                                                                           ^^^^^^^^^^^^^

    cutting    Cut the sketch at control tokens and at the ends of turns. That is a layout.
                   <|im_start|>  user\n{0}  <|im_end|>  \n  ...  assistant\n  {1}  <|im_end|>  \n
                                                                              ^^^^^^^^^^^^^^^

`drafts.py` takes a skeleton through those steps, and `layouts.py` keeps the result, so further rows
with that skeleton need no render. `whitespace.py` keeps untidy rows from having one each.

`chat/encoding.py` then fills in the values, and tokenizes the texts of many rows in one call.
Control tokens are switched off there, so the <|im_end|> that was typed in the answer stays text.

Beneath all that, `template.py` runs the template in its `sandbox.py` and reads what it searches
for, `marks.py` spells the [0], and `images.py` takes an image through it.
"""
