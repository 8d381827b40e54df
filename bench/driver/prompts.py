"""What a chat model is asked: to edit something that it is given, or to write something new."""

EDITS = [
    '''Rename the variable `res` to `total`. Reply with the whole function.

def weighted_sum(values, weights):
    """Adds up the values, each times its weight."""
    if len(values) != len(weights):
        raise ValueError("the two lists differ in length")
    res = 0.0
    for value, weight in zip(values, weights):
        res += value * weight
    return res''',
    """Fix the spelling in this text, and change nothing else.

The libary opens at nine on weekdays and at ten on Saturdays. Visitors may borow up to twelve \
books at a time, for three weeks. Books that are returned late cost twenty cents a day. The \
reading room on the second floor is quiet, and has desks with lamps and sockets. Childen have a \
corner of their own near the entrance, where stories are read aloud every Wendesday afternoon.""",
    """Change the port to 9090 and the log level to debug. Reply with the whole file.

{"server": {"host": "localhost", "port": 8080, "timeout_seconds": 30, "keep_alive": true},
 "database": {"name": "orders", "user": "reporting", "pool_size": 8, "read_only": true},
 "logging": {"level": "info", "file": "service.log", "rotate_daily": true}}""",
    """Add type hints to this Python class.

class Inventory:
    def __init__(self):
        self.counts = {}

    def add(self, name, amount):
        self.counts[name] = self.counts.get(name, 0) + amount

    def remove(self, name, amount):
        if self.counts.get(name, 0) < amount:
            raise KeyError(name)
        self.counts[name] -= amount""",
    """Rewrite this JavaScript with `const` and `let` in the place of `var`.

function groupByOwner(tickets) {
  var groups = {};
  for (var i = 0; i < tickets.length; i++) {
    var owner = tickets[i].owner || "nobody";
    if (!groups[owner]) {
      groups[owner] = [];
    }
    groups[owner].push(tickets[i].title);
  }
  return groups;
}""",
    """Copy this notice, with Thursday as the day of the meeting.

Dear residents, our yearly meeting takes place on Monday at seven in the evening, in the hall \
behind the bakery. We will talk about the repair of the roof, the new bicycle shed and the budget \
for the garden. If you cannot come, please give your vote to a neighbour in writing. Tea and cake \
will be served afterwards, and everyone is welcome to stay.""",
    """Change this query to count only the orders of 2024, and show it in full.

SELECT customers.name, customers.city, COUNT(orders.id) AS order_count, SUM(orders.total) AS spent
FROM customers
JOIN orders ON orders.customer_id = customers.id
WHERE orders.status = 'paid'
GROUP BY customers.name, customers.city
HAVING SUM(orders.total) > 500
ORDER BY spent DESC
LIMIT 20;""",
    """This C function has an off-by-one error. Give the corrected function.

int count_vowels(const char *text, size_t length) {
    int count = 0;
    for (size_t i = 0; i <= length; i++) {
        char letter = tolower(text[i]);
        if (letter == 'a' || letter == 'e' || letter == 'i' || letter == 'o' || letter == 'u') {
            count++;
        }
    }
    return count;
}""",
    """Turn these steps into a numbered list, keeping their words.

Warm the oven to two hundred degrees. Rub the butter into the flour until it looks like crumbs. \
Stir in the sugar and a pinch of salt. Peel the apples and cut them into thin slices. Lay the \
slices in a dish and cover them with the crumbs. Bake for half an hour, until the top is golden.""",
    """Give each input of this form the attribute `required`.

<form action="/signup" method="post">
  <label for="name">Your name</label>
  <input id="name" name="name" type="text">
  <label for="mail">Your address</label>
  <input id="mail" name="mail" type="email">
  <label for="secret">A password</label>
  <input id="secret" name="secret" type="password">
  <button type="submit">Sign up</button>
</form>""",
]

CHATS = [
    "Why is the sky blue, and why are sunsets red?",
    "Write a Python function that says whether a word is a palindrome, and explain it.",
    "I have three days in Lisbon. What should I see?",
    "Explain to a child how vaccines work.",
    "Write a short story about a lighthouse keeper who finds a letter.",
    "What are the differences between a process and a thread?",
    "How do I cook a good risotto?",
    "A train goes 150 km in two hours. How far does it get in five? Show your steps.",
    "Write a polite email that asks my landlord to repair the heating.",
    "What caused the fall of the Western Roman Empire?",
]


def in_chatml(question: str) -> str:
    """In SmolLM2's format."""
    turns = ("system", "You are a helpful assistant."), ("user", question)
    return "".join(f"<|im_start|>{who}\n{text}<|im_end|>\n" for who, text in turns) + (
        "<|im_start|>assistant\n"
    )
