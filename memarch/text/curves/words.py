"""The words of an episode. No word is in two lists, so filler never repeats a key or a value."""

# ruff: noqa: SIM905 (a list would take a line for each word)

ADJECTIVES = """
    red blue green yellow black white brown grey pink purple golden silver big small tall short
    young old fast slow happy sad angry calm brave shy proud lazy busy clever silly wise
    kind rude loud quiet hungry sleepy lucky poor rich strong weak thin fat tiny huge wild
    gentle fierce curious nervous polite lonely friendly funny serious honest dirty clean wet dry
    tired eager
""".split()
ANIMALS = """
    fox owl cat dog wolf bear lion tiger horse cow pig sheep goat duck goose swan
    mouse rat rabbit deer frog snake turtle whale shark seal crab eagle hawk crow parrot pigeon
    monkey elephant camel spider bee ant moth butterfly beetle worm snail lizard bat squirrel
    chicken turkey salmon dolphin otter beaver badger donkey zebra giraffe panda penguin leopard
    bull lamb pony toad eel
""".split()
PLACES = """
    Paris London Rome Berlin Madrid Vienna Athens Moscow Tokyo Beijing Delhi Cairo Sydney Boston
    Chicago Toronto Dublin Oxford Venice Florence Milan Amsterdam Geneva Prague Seattle Denver
    Houston Miami Atlanta Detroit Dallas Portland Spain Italy Germany Poland Sweden Norway Finland
    Denmark Greece Portugal Egypt Kenya Nigeria Ghana Brazil Peru Chile Mexico Cuba Canada Japan
    China India Iran Iraq Vietnam Thailand Nepal Iceland Scotland Alaska Hawaii
""".split()
SUBJECTS = """
    baker farmer doctor teacher sailor painter driver singer tailor nurse pilot judge miner cook
    clerk poet
""".split()
VERBS = """
    opened closed painted carried found moved sold bought fixed washed dropped lifted counted
    packed borrowed polished
""".split()
OBJECTS = """
    boxes chairs bottles baskets windows tables lamps bags plates clocks boots barrels jars
    mirrors drums ladders
""".split()
