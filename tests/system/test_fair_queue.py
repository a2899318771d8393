from collections import Counter

from engine.system.fair_queue import RoundRobin, WeightedFairQueue


def serve(queue, count):
    served = Counter()
    for _ in range(count):
        user = queue.choose()
        queue.charge(user, 1)
        served[user] += 1
    return served


def test_users_are_served_by_weight_and_idling_earns_nothing():
    queue = WeightedFairQueue({"ada": 1, "bob": 4})
    queue.join("bob")
    queue.leave("bob")
    queue.join("ada")
    assert serve(queue, 100) == {"ada": 100}
    queue.join("bob")
    assert serve(queue, 4) == {"bob": 4}  # The clock stands at the start of ada's last turn.
    assert serve(queue, 100) == {"ada": 20, "bob": 80}


def test_credit_puts_a_newcomer_first_until_it_is_spent_or_withdrawn():
    queue = WeightedFairQueue({"ada": 1, "bob": 2})
    queue.join("ada")
    queue.join("bob", credit=3)
    assert serve(queue, 2) == {"bob": 2} and queue.has_credit("bob")
    queue.join("bob")
    assert queue.waiting == ["ada", "bob"] and not queue.has_credit("bob")


def test_a_debt_outlasts_leaving_but_not_being_forgotten():
    queue = WeightedFairQueue({"ada": 1, "bob": 2})
    queue.join("bob")
    queue.charge("ada", 5)
    for depart, lead in ((queue.leave, 10), (queue.forget, 0)):
        depart("ada")
        assert queue.waiting == ["bob"]
        queue.join("ada")
        assert queue.lead("ada", "bob") == lead


def test_a_served_queue_goes_last_or_is_dropped_when_empty():
    queues, served = RoundRobin(), []
    for key, values in (("a", [1, 2, 3]), ("b", [4]), ("c", [5, 6])):
        queues.queue_of(key).extend(values)
    while queues:
        key = next(iter(queues))
        served.append(queues[key].popleft())
        queues.rotate(key)
    assert served == [1, 4, 5, 2, 6, 3]
